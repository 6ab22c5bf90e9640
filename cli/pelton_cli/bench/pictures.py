"""JPEG files that no cache has seen, about as large and as slow to decode as photos."""

import base64
import io
import random


def fresh_pictures(count: int, side: int) -> list[str]:
    """As `data:` addresses. One of 1,024 x 1,024 has about 250 kB."""
    from PIL import Image  # only these workloads need it

    def noise(size: int) -> Image.Image:
        return Image.frombytes("RGB", (size, size), random.randbytes(3 * size * size))

    shapes, grain = (noise(size).resize((side, side)) for size in (side // 32 + 1, side // 2 + 1))
    picture, addresses = Image.blend(shapes, grain, 0.15), []
    for _ in range(count):
        picture.paste(noise(16))
        picture.save(file := io.BytesIO(), "JPEG", quality=85)
        addresses.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return addresses
