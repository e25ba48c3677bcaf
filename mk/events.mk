# Sleeping on completion events.

.PHONY: test-events
TESTS += test-events

test-events: test-examples
	timeout 120 $(ON_SIM)/tokio_events >$(TARGET_DIR)/example.out
	grep 'woken by the event descriptor' $(TARGET_DIR)/example.out
