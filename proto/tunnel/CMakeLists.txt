throng_library(throng_tunnel SOURCES mux.c keys.c packets.c receive.c send.c stream.c tunnel.c LINKS throng_proto)

throng_test(proto_tunnel_test SOURCES tests/tunnel_test.c LINKS throng_tunnel throng_test_keys)
