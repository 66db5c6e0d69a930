"""Measure a pretrained ImageNet classifier on a folder whose subfolders are WordNet ids (n01440764...).

python examples/evaluate.py FOLDER

It needs `pip install timm`, and downloads the model from huggingface.co.
"""

import argparse

import timm
import torch
from timm.data import ImageNetInfo
from torchvision import datasets, transforms

from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="any of ImageNet's 1,000 class folders")
parser.add_argument("--model", default="hf_hub:timm/resnet18.a1_in1k", help="a timm name, or local-dir:PATH")
parser.add_argument("--address", help="a running `feedline serve`; without it, private workers")
parser.add_argument("--workers", type=int, default=2)
options = parser.parse_args()

recipe = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
dataset = datasets.ImageFolder(options.folder, recipe)

# The folder may hold only some of the classes, so its labels are not the model's.
wordnet_ids = ImageNetInfo().label_names()
if unknown := sorted(set(dataset.classes) - set(wordnet_ids)):
    parser.error(f"these folders are not named after ImageNet classes: {unknown[:5]}")
model_label = torch.tensor([wordnet_ids.index(name) for name in dataset.classes])

device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model(options.model, pretrained=True).to(device).eval()
loader = DataLoader(dataset, batch_size=50, num_workers=options.workers, address=options.address)

top1 = top5 = 0
with torch.inference_mode():
    for images, labels in loader:
        hits = model(images.to(device)).topk(5).indices.cpu() == model_label[labels, None]
        top1 += int(hits[:, 0].sum())
        top5 += int(hits.sum())
print(f"{len(dataset)} images: top-1 {top1 / len(dataset):.1%}, top-5 {top5 / len(dataset):.1%}")
