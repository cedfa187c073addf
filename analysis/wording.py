"""Figures as text, the same wherever a verdict is shown."""


def level_text(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    if metric == "ppl":
        return format(value, ",.2f" if value < 1e9 else ".2e")
    return format(value, ".4f" if metric == "bpb" else ".2%")


def change_text(metric: str, change: float | None) -> str:
    return _relative(metric, change, "+")


def size_text(metric: str, size: float | None) -> str:
    return _relative(metric, size, "")


def _relative(metric: str, value: float | None, sign: str) -> str:
    if value is None:
        return ""
    digits = ".2f" if abs(value) < 0.01 else ".1f" if value < 1e4 else ".1e"
    return format(value * 100, sign + digits) + (" points" if metric.startswith("acc") else "%")
