"""The layers that several models share, and XCrossNet's, in plain torch."""
