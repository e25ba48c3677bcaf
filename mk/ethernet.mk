# Raw Ethernet, judged by tcpdump: it reads the capture, and checks the offloaded checksums.

.PHONY: test-capture
TESTS += test-capture

test-capture: test-examples
	for profile in roce roce,no-real-time; do \
		timeout 120 $(subst --fabric,--profile $$profile --fabric,$(ON_SIM))/capture \
			$(TARGET_DIR)/example.pcap 2000 --send | grep '2000 frames had good' || exit; \
		PATH=$$PATH:/usr/sbin tcpdump -nvv -tt -r - <$(TARGET_DIR)/example.pcap >$(TARGET_DIR)/example.out || exit; \
		grep -c '192.0.2.2.9: .udp sum ok' $(TARGET_DIR)/example.out | grep -x 2000 || exit; \
		! grep 'bad cksum' $(TARGET_DIR)/example.out || exit; \
		age=$$(($$(date +%s) - $$(head -n 1 $(TARGET_DIR)/example.out | cut -d. -f1))); \
		test $$age -ge 0 -a $$age -lt 600 || exit; \
	done
