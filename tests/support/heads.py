import inspect
from unittest import mock


def with_head(cls, transform):
    """For the length of a `with`, the class's own `forward` ends by transforming its logits."""
    stock = cls.forward

    def forward(*args, **kwargs):
        output = stock(*args, **kwargs)
        output.logits = transform(output.logits)
        return output

    forward.__signature__ = inspect.signature(stock)
    return mock.patch.object(cls, "forward", forward)
