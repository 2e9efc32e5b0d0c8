"""The exception by which a recognizer or a lowering declines a rewrite."""

import onnx_ir as ir

from onnxweld.graph.nodes import describe_node


class RefusalError(Exception):
    """Raised when a rewrite does not apply, with the location and the expected and actual forms."""

    def __init__(self, location: ir.Node | ir.Value, expected: str, actual: str) -> None:
        super().__init__(expected, actual)
        self.location, self.expected, self.actual = location, expected, actual

    @property
    def location_label(self) -> str:
        node = self.location if isinstance(self.location, ir.Node) else self.location.producer()
        return f"value '{self.location.name}'" if node is None else describe_node(node)
