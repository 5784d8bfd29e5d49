"""Print a Markdown table a row at a time, so that a run that is cut short leaves what it had."""


def print_head(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
