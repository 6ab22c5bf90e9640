"""What one call may ask for in images."""

MAX_BODY_BYTES = 256 << 20  # of a chat with its images; all else in it has the usual limit
MAX_FILE_BYTES = 64 << 20
MAX_IMAGES = 1000
MAX_SIDE = 65_535
MAX_PIXELS = 210_000_000  # the largest phone cameras have 200 million
MAX_CALL_PIXELS = 1 << 32  # of all a call's files, which bounds the time to decode them
MAX_RESIZED_BYTES = 1 << 30  # of all a call's images, as the engine holds them
MAX_HELD_BYTES = 2 << 30  # of the bodies and files of open calls, for each worker
MAX_FETCH_SECONDS = 20.0  # for all of a call's web addresses
MAX_REDIRECTS = 5
