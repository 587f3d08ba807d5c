"""A call's arguments, as they were given and as the tool would take them."""

from dataclasses import dataclass

from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.computations import NormalizeArguments
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.value import Value, digest
from retinue.workflows.memory.access import access_for
from retinue.workflows.policy.writes import signature_of
from retinue.workflows.state.scope import Scope


@dataclass
class Arguments:
    """Normalizing lets a call be recognised, and judged the same, however a model words it.

    Only the tool's own code can do that, so it takes a local activity. Arguments that are stored, or that
    have images, take an ordinary one, which can wait out an outage of ClickHouse.
    """

    scope: Scope
    spec: ToolSpec
    given: Value
    signature: str = ""
    _reply: ToolReply | None = None

    async def normalize(self) -> ToolReply:
        """The arguments as the tool would get them, or why it would not take them."""
        scope, spec = self.scope, self.spec
        is_revision_1 = scope.state.revision == 1
        if self._reply is None or is_revision_1:
            request = NormalizeArguments(tool=spec.name, arguments=self.given)
            if is_revision_1 or self.given.ref or spec.takes_images:
                self._reply = await scope.compute(request, ToolReply, f"read the arguments of {spec.name}")
            else:
                self._reply = await scope.compute_locally(request, ToolReply)
        assert self._reply is not None
        return self._reply

    async def normalized_or_given(self) -> Value:
        reply = await self.normalize()
        return self.given if reply.fault else reply.result

    async def sign(self) -> str:
        return self.signature or self.sign_as(await self.normalized_or_given())

    def sign_as(self, meant: Value) -> str:
        self.signature = signature_of(self.spec, meant)
        if self.scope.state.revision > 1 and (access := access_for(self.scope, self.spec)):
            # Two agents who write the same entry to shelves of their own make two different writes.
            self.signature = digest(self.signature, access.shelf.owner)[:24]
        return self.signature
