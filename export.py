"""Write a trained model, by default the newest, in a format that other programs load.

python export.py --format=hf --to=my_model
python export.py --format=gguf --to=my_model.gguf --precision=q8_0
python export.py --to=hf://NAME/REPO
"""

from dataclasses import dataclass

from slmkit.common.command import run_command
from slmkit.common.flags import read_options
from slmkit.interop.exporting import Export, check_destination, export_model
from slmkit.interop.lookup import chosen_run
from slmkit.settings.choice import RunChoice


@dataclass(frozen=True, kw_only=True)
class Options(Export, RunChoice):
    pass


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    destination = check_destination(options)
    run = chosen_run(options)
    export_model(run, run.load_model(), destination)
    print(options.to)


if __name__ == "__main__":
    run_command(main)
