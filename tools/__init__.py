"""Programs for developing AgentENV."""
