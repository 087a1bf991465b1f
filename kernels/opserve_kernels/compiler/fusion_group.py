"""The result of fusion: the nodes that are computed together."""

from dataclasses import dataclass, field

from opserve_core.ir.node import Node


@dataclass(eq=False)
class FusionGroup:
    """The fusion roots that are computed together, usually by one loop."""

    roots: list[Node]
    # The node that determines the loop's structure, such as a reduction. None if it is elementwise.
    anchor: Node | None
    # The roots that are written to memory: results of the function, and operands of other groups.
    stored_roots: list[Node] = field(default_factory=list)
    # The other groups that read one of `roots`.
    consumers: set["FusionGroup"] = field(default_factory=set)
    # Whether one of `roots` is a result of the function.
    has_result: bool = False
