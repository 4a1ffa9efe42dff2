"""The ranking metrics again, in sets and dicts, with nothing of the product's."""

import math
from collections import Counter, defaultdict

import numpy as np


def lists_of(pairs):
    lists = defaultdict(set)
    for source, item in pairs:
        lists[str(source)].add(str(item))
    return lists


def by_vectors(users, items, seen, k):
    names, table = np.array(list(items)), np.stack(list(items.values()))

    def rank(user):
        if user not in users:
            return []
        best = names[np.argsort(-(table @ users[user]), kind="stable")[: k + len(seen[user])]]
        return [item for item in best.tolist() if item not in seen[user]][:k]

    return rank


def by_popularity(seen, k):
    popular = [
        item for item, _ in Counter(i for items in seen.values() for i in items).most_common()
    ]
    return lambda user: [item for item in popular[: k + len(seen[user])] if item not in seen[user]][
        :k
    ]


def by_shared_users(seen, k):
    users_of = lists_of((item, user) for user, items in seen.items() for item in items)

    def rank(user):
        scores = Counter()
        for own in seen[user]:
            for other in users_of.keys() - seen[user]:
                if shared := len(users_of[own] & users_of[other]):
                    scores[other] += shared / math.sqrt(len(users_of[own]) * len(users_of[other]))
        return [item for item, _ in scores.most_common(k)]

    return rank


def metrics(rank, answers, k, catalogue):
    recalls, ndcgs, listed = [], [], set()
    for user, wanted in answers.items():
        best = rank(user)
        listed.update(best)
        recalls.append(len(wanted.intersection(best)) / len(wanted))
        gain = sum(1 / math.log2(place + 2) for place, item in enumerate(best) if item in wanted)
        ndcgs.append(gain / sum(1 / math.log2(place + 2) for place in range(min(k, len(wanted)))))
    hits = np.mean(np.array(recalls) > 0)
    return {
        "recall": np.mean(recalls),
        "ndcg": np.mean(ndcgs),
        "hit_rate": hits,
        "coverage": len(listed) / catalogue,
    }
