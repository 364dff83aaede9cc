"""Print the operations in a decode step, against mlx-lm's for one sequence. It needs no GPU."""

from tests import operations


def main():
    print("| Architecture | mlx-lm, 1 sequence | Needle, 1 | Needle, 8 | Needle, 32 |")
    print("| --- | --- | --- | --- | --- |")
    for kind in operations.ARCHITECTURES:
        baseline_count = operations.count_baseline_operations(kind)
        engine = operations.create_gpu_engine(operations.create_deep_model(kind))
        counts = [operations.count_decode_operations(engine, n) for n in (1, 8, 32)]
        cells = [f"{count} ({count / baseline_count:.2f}x)" for count in counts]
        print(f"| `{kind}` | {baseline_count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
