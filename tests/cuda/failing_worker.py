"""The worker of `doctor --gpu`, on a card that fails at once."""

from tests.cuda import cards
from trackmerge.cli._gpu import worker


def main():
    cards.fail()
    worker.main()
