"""`Trainer(callbacks=[ObserverCallback()])` and `GradNormMonitor`, for Lightning."""

try:
    import lightning.pytorch  # noqa: F401
except ImportError as error:
    raise ImportError('These callbacks need Lightning. Run: pip install "torch-observer[lightning]"') from error

from observer.integrations.lightning.callback import ObserverCallback
from observer.integrations.lightning.grad_norm import GradNormMonitor

__all__ = ["GradNormMonitor", "ObserverCallback"]
