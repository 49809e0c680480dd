"""The model of a run whose settings name none."""

from fedsim.config.registry import KINDS
from fedsim.config.schema import Experiment
from fedsim.config.validation import choose
from fedsim.errors import BadInput
from fedsim.models.base import Model
from fedsim.tasks.inputs import Inputs


def with_default_model(settings: Experiment, inputs: Inputs) -> Experiment:
    """The settings with `bag`, or `lstm` for the next token, where no model is named and `mlp` cannot read the data."""
    model = settings.model
    if "name" in model.model_fields_set or (inputs.dtype.startswith("float") and not inputs.fields):
        return settings
    if inputs.fields:
        names = ", ".join(field.name for field in inputs.fields)
        raise BadInput(f"model: no built-in model takes several inputs ({names}). Name your own, as file.py:Network.")
    if inputs.kind != "text" and not inputs.per_position:
        raise BadInput(
            f"model: the inputs are of type {inputs.dtype}. If they are token ids, name bag, cnn1d, lstm or "
            "transformer. If they are measurements, save them as floats."
        )
    name, given = "lstm" if inputs.per_position else "bag", model.model_dump(exclude_unset=True)
    if own := sorted(given.keys() - Model.model_fields.keys()):  # they were read as the MLP's
        raise BadInput(
            f"model.{own[0]}: name the model that it is for. For this data the default is model.name={name}."
        )
    chosen = choose(KINDS["models"], given | {"name": name})
    return settings.model_copy(update={"model": chosen})
