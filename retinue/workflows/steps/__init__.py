"""The interpreter of a team's flow, and the handlers of most kinds of step."""
