throng_library(throng_test_keys SOURCES test_keys.c LINKS throng_proto)

throng_test(proto_credential_test SOURCES credential_test.c LINKS throng_test_keys)
throng_test(proto_flow_test SOURCES flow_test.c)
throng_test(proto_handshake_test SOURCES handshake_test.c LINKS throng_test_keys PkgConfig::JANSSON)
throng_test(proto_round_trip_test SOURCES round_trip_test.c)
throng_test(proto_resumption_test SOURCES resumption_test.c LINKS throng_test_keys)
throng_test(proto_profile_renewal_test SOURCES profile_renewal_test.c LINKS throng_test_keys)
