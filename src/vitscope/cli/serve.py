import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.app.config import OUT, ServeConfig
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, load_options, loads
from vitscope.cli.output import print_result
from vitscope.cli.reading import reads


@loads()
@reads("data", "test")
@o.takes(ServeConfig)
def serve(
    context: typer.Context,
    options: o.Values,
    data: Annotated[
        str | None,
        typer.Argument(help="The images to browse and audit. Default: two sample photos.", show_default=False),
    ] = None,
    versus: Annotated[
        list[str] | None, typer.Option(help="Another model, to compare side by side. Repeat it for several.")
    ] = None,
    features: Annotated[Path | None, typer.Option(help="A folder of features to explore and steer.")] = None,
    audit: Annotated[Path | None, typer.Option(help="A folder from 'vitscope audit', to repair the model.")] = None,
    test: Annotated[str | None, typer.Option(help="Labelled images that test an audit and a repair.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for what you save. It is read at the start.")] = Path(OUT),
    json: o.Json = False,
    model: Annotated[
        str | None, o.of_model(f"{o.MODEL_HELP} Default: that of --features or --audit, or {o.DEFAULT_MODEL}.")
    ] = None,
) -> None:
    """Explore a model in the browser: heatmaps, hidden regions, features, audits and repairs."""
    from vitscope.api.audit_models import audited_model
    from vitscope.app.serving import check_installed
    from vitscope.audits.stored import StoredAudit

    check_installed()
    loading = load_options(context)
    if audit and not (model or features):
        loaded = audited_model(StoredAudit.read(audit.expanduser()), **loading)
    else:
        loaded = load_model(context, model)
    others = [vitscope.load(name, device=loading["device"], dtype=loading["dtype"]) for name in versus or ()]
    with vitscope.serve(
        loaded, data, out, versus=others, features=features, audit=audit, test=test, **options
    ) as server:
        print_result(server, json, "Press Ctrl-C to stop the server.")
        sys.stdout.flush()
        with suppress(KeyboardInterrupt):
            server.wait()
