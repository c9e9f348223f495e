"""TensorFlow jobs of several processes, which Tremula lacks."""

from ._absent import refusing

__getattr__ = refusing("horovod", "Use replicas in one process.")
