from tests.chat.templates import folder_of, model_of  # noqa: F401
