"""What a pass leaves in a stream's attributes is found without reading a large one again and again."""

from feedline.state.leftovers import Leftovers


class CountsReads:
    reads = 0

    def __reduce__(self):
        self.reads += 1
        return CountsReads, ()


class Tokenizing:
    def __init__(self):
        self.vocabulary = [CountsReads(), *map(str, range(50_000))]
        self.buffer = [1, 2]


def test_an_attribute_that_is_too_large_to_checksum_is_read_once():
    leftovers = Leftovers(stream := Tokenizing())
    for _ in range(3):
        leftovers.begin_pass(())
        assert leftovers.look(has_own_state=True) == ()
    assert stream.vocabulary[0].reads == 1


def test_changes_are_still_found_in_a_later_pass():
    leftovers = Leftovers(stream := Tokenizing())
    leftovers.begin_pass(())
    leftovers.begin_pass(())
    stream.vocabulary.append("new")
    stream.buffer[0] = 3
    assert leftovers.look(has_own_state=True) == ("buffer", "vocabulary")
