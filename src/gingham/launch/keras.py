"""Points Keras 3 at a device, through its PyTorch backend. Keras reads both choices at import."""

import sys

from gingham.choice import choose, open_device
from gingham.errors import GinghamError
from gingham.settings import set_variables


def configure_keras(device_id: str | None) -> None:
    chosen = choose(device_id)
    if keras := sys.modules.get("keras"):
        is_torch = keras.backend.backend() == "torch"
        if not (is_torch and keras.ops.zeros(0).device == open_device(chosen)):
            raise GinghamError(
                "Keras has already been imported, for another backend or device; call "
                "gingham.configure_keras() before `import keras` (in a notebook, restart it first)"
            )
    set_variables(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE=str(open_device(chosen)))
