"""The short form of `tests.timing.planted`."""

from tests.timing import planted


def test_the_account_of_generated_loops_is_as_planted(tmp_path):
    found = planted.run(tmp_path, range(4))
    # A busy machine adds time that no plan has. So a loop that is off gets one more run, and must then be right.
    (again := tmp_path / "again").mkdir()
    found |= planted.run(again, [seed for seed, faults in found.items() if faults])
    assert found == {seed: [] for seed in range(4)}
