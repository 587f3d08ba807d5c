# An order that waits up to three days for its carrier, and is undone if it fails. It needs no model and no key.
#
#   retinue run examples/orders '{"order": "A-1", "sku": "KETTLE", "country": "AQ"}'
#   retinue run examples/orders '{"order": "A-2", "sku": "KETTLE", "country": "DE"}' --id A-2
#   retinue signal A-2 shipped '{"tracking": "JD0002"}'   # in another terminal, while that order waits
#   retinue undo A-2 --team examples/orders
#   pytest examples/orders
#
# No carrier goes to Antarctica, so the first order fails: the charge is voided, and the stock released.
# The second waits. Send it the signal from another terminal, as the carrier's webhook would.

team: orders
description: Reserves stock, charges a card, books a carrier, and waits until the parcel has left.
tool_files: [tools.py]
input_schema: {order: string, sku: string, country: string}
# With `hold`, a failed step would first ask a person whether to try again. A failed undo asks either way.
on_failure: fail

agents: []

flow:
  - {tool: reserve, undo: release}
  - tool: charge
    undo: void
    input: {order: "{{ input.order }}", cents: "{{ reserve.cents }}"}
  - {tool: book, undo: cancel_booking, input: "{{ input }}"}
  # A webhook that knows only the order's number can use the bus: retinue publish shipped DATA --key A-2
  - wait_for: shipped
    key: input.order
    schema: {tracking: string}
    timeout: 3d
    on_timeout: continue
  - when: shipped is none
    fail: The carrier did not collect {{ input.order }} within three days.

output: {order: "{{ input.order }}", tracking: "{{ shipped.tracking }}"}
