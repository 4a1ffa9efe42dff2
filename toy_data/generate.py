"""Writes a small shop with planted communities. Run it to rewrite the files beside it.

User `u<n>` and item `<1000 + n>` belong to community n % COMMUNITIES.
"""

import random
from pathlib import Path

COMMUNITIES, USERS, ITEMS = 8, 480, 320
CLICKS, BUYS, HELD_OUT = 12, 4, 2
OWN_COMMUNITY = 0.92


def main() -> None:
    chance = random.Random(0)
    files: dict[str, list[str]] = {"clicks": [], "buys": [], "held_out": []}
    for user in range(USERS):
        items: dict[int, None] = {}
        while len(items) < CLICKS + BUYS + HELD_OUT:
            own = chance.random() < OWN_COMMUNITY
            community = user % COMMUNITIES if own else int(chance.random() * COMMUNITIES)
            rank = int(chance.random() ** 1.3 * ITEMS / COMMUNITIES)
            items[1000 + rank * COMMUNITIES + community] = None
        lines = [f"u{user}\t{item}\n" for item in items]
        files["clicks"] += lines[:CLICKS]
        files["buys"] += lines[CLICKS : CLICKS + BUYS]
        files["held_out"] += lines[CLICKS + BUYS :]
    files["communities"] = [f"user\tu{n}\t{n % COMMUNITIES}\n" for n in range(USERS)]
    files["communities"] += [f"item\t{1000 + n}\t{n % COMMUNITIES}\n" for n in range(ITEMS)]
    for name, lines in files.items():
        Path(__file__).with_name(f"{name}.tsv").write_text("".join(lines))
    events = sorted(
        f"2024-03-{1 + int(chance.random() * 30):02},{','.join(line.split())},{event}\n"
        for name, event in (("clicks", "click"), ("buys", "buy"))
        for line in files[name]
    )
    Path(__file__).with_name("events.csv").write_text(
        "date,user_id,item_id,event\n" + "".join(events)
    )


if __name__ == "__main__":
    main()
