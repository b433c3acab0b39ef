"""The benchmark suites. Each module measures one area and declares its targets."""
