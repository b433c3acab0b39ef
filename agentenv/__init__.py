"""AgentENV: microVM sandboxes for AI agents, behind the E2B API."""

HOME_ENVIRONMENT_VARIABLE = "AGENTENV_HOME"
