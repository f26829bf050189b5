"""This model is computed by longzoo, which must be installed. Loading it runs the files listed below, from code/."""

from longzoo.utils.remote_code import RemoteConfig, RemoteModel


class LongzooConfig(RemoteConfig):
    pass


class LongzooForCausalLM(RemoteModel):
    config_class = LongzooConfig
    format_version = 1
    layer_files = ["layer.py"]
