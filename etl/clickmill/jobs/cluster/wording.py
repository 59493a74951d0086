"""Formats the numbers in the sentences that describe clusters."""

SIGNIFICANT_DIGITS = 4
MAX_VALUE_LENGTH = 40


def percent(share: float) -> str:
    """Formats a share. It never rounds to 0% or 100%, which would say "none" or "all"."""
    if 0 < share < 0.0001:
        return "under 0.01%"
    if 0 < share < 0.0995:
        return f"{100 * share:.2g}%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def number(value: float) -> str:
    """Formats a raw number. It keeps every digit before the decimal point."""
    if 10 ** (SIGNIFICANT_DIGITS - 1) <= abs(value) < 1e15:
        return f"{value:,.1f}".removesuffix(".0")
    return f"{value:.{SIGNIFICANT_DIGITS}g}"


def quoted(value: str) -> str:
    """Formats a category's value on one line, and shortens a long one."""
    text = "".join(character if character.isprintable() else " " for character in value)
    return f'"{text[:MAX_VALUE_LENGTH]}..."' if len(text) > MAX_VALUE_LENGTH else f'"{text}"'
