"""The model of a run whose settings name none."""

from fedsim.config.registry import KINDS
from fedsim.config.schema import Experiment
from fedsim.config.validation import choose
from fedsim.errors import BadInput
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
    given = model.model_dump(exclude_unset=True)
    if inputs.per_position and len(given.get("hidden", ())) == 1:  # the MLP's options have made a list of the number
        (given["hidden"],) = given["hidden"]
    chosen = choose(KINDS["models"], given | {"name": "lstm" if inputs.per_position else "bag"})
    return settings.model_copy(update={"model": chosen})
