"""``envbuild resolve``."""

from typer import Context

from envbuild.cli.options import shared


@shared.takes_wish
def resolve(flags: shared.Flags, context: Context, as_json: shared.Json = False) -> int:
    """Choose a stack, or say why none fits. Works offline."""
    from msgspec import structs

    from envbuild.cli.options.build_inputs import gather
    from envbuild.cli.output.summaries import show_resolution
    from envbuild.compatibility.resolver import resolve
    from envbuild.model.target import Target

    wish = gather(flags)
    target = wish.target
    if not target.machines:
        from envbuild.nvidia.host.local_machine import preferred_machines

        target = Target.of(preferred_machines(), "detected")
    vendor = wish.sources().vendor_allowed
    found = resolve(wish.request, target, vendor=vendor)
    found = structs.replace(found, warnings=tuple(dict.fromkeys(found.warnings + wish.notes)))
    if not found.compatible:
        from envbuild.cli.output.refusals import refuse_offline

        return refuse_offline(found, wish, context)
    return show_resolution(found, wish, as_json)
