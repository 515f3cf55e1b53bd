"""The few lines that end a run."""

from pathlib import Path
from typing import Any

from pipeline.manifest import Manifest


def summary(
    name: str,
    manifest: Manifest,
    goldens: dict[str, Any],
    quality: dict[str, Any],
    speed: dict[str, Any],
    files: dict[str, Path],
) -> str:
    sample = next((case for case in goldens["cases"] if case["adapter"] == 0), goldens["cases"][0])
    loss = "not measured"
    if total := quality.get("total"):
        parts = [f"{part} {quality[part]['kl']:.2g}" for part in ("quantization", "engine") if part in quality]
        split = f" ({', '.join(parts)})" if parts else ""
        loss = f"{total['kl']:.2g}{split}; the same top token at {total['top1']:.1%} of positions"
    speedup = f", {speed['speedup']:.1f} times transformers" if "speedup" in speed else ""
    rows = {
        "prompt": _one_line(sample["prompts"][0]),
        "answer": _one_line(sample["answers"][0][0]),
        "KL": loss,
        "speed": f"{speed['decode_tokens_per_s']:.0f} tokens/s{speedup}",
        "size": f"{speed['engine_mb']:.0f} MB on disk, {speed['peak_memory_mb']:.0f} MB in memory",
        **{label: path.as_posix() for label, path in files.items()},
    }
    title = f"{name}, {manifest.recipe.format}, on {manifest.engine}"
    return "\n".join([title, *(f"  {label:<8}{text}" for label, text in rows.items())]) + "\n"


def _one_line(text: str) -> str:
    """Model output may hold control characters, which a terminal would obey."""
    plain = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return plain if len(plain) <= 100 else plain[:97] + "..."
