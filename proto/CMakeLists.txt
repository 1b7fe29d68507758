find_program(PROTOC_C protoc-c REQUIRED)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
    OUTPUT ${generated}/throng.pb-c.c ${generated}/throng.pb-c.h
    COMMAND ${PROTOC_C} --c_out=${generated} -I${CMAKE_CURRENT_SOURCE_DIR}/wire throng.proto
    DEPENDS wire/throng.proto)
add_library(throng_wire STATIC ${generated}/throng.pb-c.c)
target_include_directories(throng_wire SYSTEM PUBLIC ${generated})
target_link_libraries(throng_wire PUBLIC PkgConfig::PROTOBUF_C)

throng_library(throng_proto
    SOURCES
        wire/arena.c
        identity/binary_profile.c
        identity/authorities.c
        identity/credential.c
        endpoint/control.c
        endpoint/endpoint.c
        endpoint/engine.c
        endpoint/idmap.c
        endpoint/ports.c
        endpoint/progress.c
        endpoint/receive.c
        endpoint/send.c
        endpoint/session.c
        handshake/handshake.c
        identity/keyfile.c
        wire/mail.c
        wire/publish.c
        wire/topic.c
        wire/name.c
        handshake/noise.c
        identity/profile.c
        identity/profile_renewal.c
        wire/reason.c
        handshake/resumption.c
        wire/store.c
    LINKS throng_wire throng_crypto throng_common PkgConfig::SODIUM)

add_subdirectory(tunnel)
