"""Pre-train a tiny language model on a mix of packed sources. Stop, and go on with another number of ranks.

feedline tokenize web.jsonl web --tokenizer openai-community/gpt2
feedline tokenize books.parquet books --tokenizer openai-community/gpt2
python examples/train_language_model.py web books --weights 3 1 --ranks 4 --stop-after 40
python examples/train_language_model.py web books --weights 3 1 --ranks 3

Tokenizing needs the `text` and `tables` extras.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from feedline.sources import Mix, Packed, Tokens
from feedline.torch import DataLoader

WIDTH, HEADS, LAYERS = 64, 4, 2


class TinyModel(nn.Module):
    def __init__(self, vocabulary, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, input_ids, position_ids):
        # A token sees only the earlier tokens of its own document, which begins at a position of 0.
        document = (position_ids == 0).cumsum(1)
        is_hidden = ~(document[:, :, None] == document[:, None, :]).tril()
        states = self.tokens(input_ids) + self.positions(position_ids)
        for layer in self.layers:
            states = layer(states, is_hidden.repeat_interleave(HEADS, 0))
        return self.head(states)


def train(rank, options, dataset, model, optimizer, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=options.ranks)
    batch_size = options.batch_size // options.ranks
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=options.workers, seed=0, rank="auto")
    step = 0
    if os.path.exists(options.checkpoint):
        saved = torch.load(options.checkpoint)
        step = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])  # One rank's state serves any number of ranks.
    parallel = nn.parallel.DistributedDataParallel(model)

    for batch in loader:
        # Neither padding nor a document's first token is predicted, and both have position 0.
        labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)[:, 1:]
        logits = parallel(**batch)[:, :-1]
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        # The mean is over the global batch's labels, so it does not depend on how the ranks share them.
        totals = torch.stack([loss.detach(), (labels != -100).sum()])
        dist.all_reduce(totals)
        optimizer.zero_grad()
        (loss * options.ranks / totals[1]).backward()
        optimizer.step()
        step += 1
        if rank == 0:
            print(f"step {step}: loss {totals[0] / totals[1]:.4f} on {totals[1]:.0f} tokens", flush=True)
        if step == options.stop_after:
            break

    if rank == 0:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"step": step, **state}, options.checkpoint)
    loader.close()
    dist.destroy_process_group()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", help="what `feedline tokenize` wrote")
    parser.add_argument("--weights", nargs="+", type=float, help="each source's share; by default equal")
    parser.add_argument("--vocabulary", type=int, default=50_257, help="the tokenizer's size")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--batch-size", type=int, default=12, help="sequences in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=100, help="of the whole training")
    parser.add_argument("--stop-after", type=int, help="the step at which this run saves and stops")
    parser.add_argument("--checkpoint", default="language_model.pt", help="a run goes on from it")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    options = parser.parse_args(arguments)
    if options.batch_size % options.ranks:
        parser.error("--ranks must divide --batch-size")
    if os.path.exists(options.checkpoint) and torch.load(options.checkpoint)["step"] >= options.steps:
        print(f"The training is finished. To start again, delete {options.checkpoint}.")
        return

    packed = [Packed(Tokens(source), options.length) for source in options.sources]
    dataset = Mix(packed, options.weights or [1] * len(packed), length=options.steps * options.batch_size)
    torch.set_num_threads(1)  # The ranks share this machine's cores.
    torch.manual_seed(0)
    model = TinyModel(options.vocabulary, options.length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with tempfile.TemporaryDirectory() as folder:
        shared = options, dataset, model, optimizer, f"file://{folder}/rendezvous"
        torch.multiprocessing.start_processes(train, shared, options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
