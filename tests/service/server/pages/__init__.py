"""A package, so that its files share one browser, and Playwright's event loop ends before other tests start theirs."""
