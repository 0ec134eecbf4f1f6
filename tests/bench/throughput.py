"""Runs each load on tokenweir's defaults and on llama-server's best setting for it, alternating the servers."""

import argparse
import statistics

import uvloop

from tests.servers import MODEL

from . import loads, peer


def measure_load(server, name, seed):
    with server as running:
        return uvloop.run(loads.run_load(name, running.port, seed))


def compare_servers(model, name, run_count, settings, variants):
    """Return llama-server's best setting, which the first run selects, and each server's scores on the load `name`."""
    scores = {label: [] for label in ("llama-server", *variants)}
    setting_scores = {
        setting: measure_load(peer.start_llama_server(model, *peer.SETTINGS[setting]), name, 0) for setting in settings
    }
    best_setting = (max if name in loads.THROUGHPUT_LOADS else min)(setting_scores, key=setting_scores.get)
    for seed in range(run_count):
        peer_score = (
            measure_load(peer.start_llama_server(model, *peer.SETTINGS[best_setting]), name, seed)
            if seed
            else setting_scores[best_setting]
        )
        scores["llama-server"].append(peer_score)
        for label, flags in variants.items():
            scores[label].append(measure_load(peer.start_tokenweir(model, *flags), name, seed))
    return best_setting, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="as for -p")
    parser.add_argument("--loads", nargs="+", choices=loads.LOADS, default=list(loads.LOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--settings", nargs="+", choices=peer.SETTINGS, default=list(peer.SETTINGS))
    parser.add_argument("--stock", action="store_true", help="also run tokenweir with --kernels stock")
    options = parser.parse_args()
    model = peer.resolve_gguf(options.model)
    variants = {"tokenweir": []} | ({"ggml kernels": ["--kernels", "stock"]} if options.stock else {})
    with peer.start_tokenweir(model):  # the first start compiles the kernels
        pass

    ratios = {label: [] for label in variants}
    print("| load | llama-server | its setting |", *(f"{label} | ratio | slowest run |" for label in variants))
    print("|---" * (3 + 3 * len(variants)) + "|")
    for name in options.loads:
        setting, scores = compare_servers(model, name, options.runs, options.settings, variants)
        peer_score = statistics.median(scores["llama-server"])
        cells = [name, f"{peer_score:.3g}", setting]
        for label in variants:
            median_score = statistics.median(scores[label])
            worst_score = (min if name in loads.THROUGHPUT_LOADS else max)(scores[label])
            cells += [
                f"{median_score:.3g}",
                f"{median_score / peer_score:.2f}",
                f"{worst_score / median_score - 1:+.0%}",
            ]
            if name in loads.THROUGHPUT_LOADS:
                ratios[label].append(median_score / peer_score)
        print("|", " | ".join(cells), "|", flush=True)
    for label, values in ratios.items():
        if values:
            print(f"{label}: {statistics.geometric_mean(values):.2f}x, the geometric mean of {len(values)} loads")


if __name__ == "__main__":
    main()
