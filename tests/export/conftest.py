import pytest


@pytest.fixture
def save(tmp_path):
    """A function that saves a checkpoint with random weights in `tmp_path`, and returns the model."""
    import torch
    import transformers

    def save(class_name, config):
        torch.manual_seed(0)
        model_class = getattr(transformers, class_name)
        model = model_class(model_class.config_class(**config, initializer_range=0.2))
        model.save_pretrained(tmp_path)
        return model.eval()

    return save
