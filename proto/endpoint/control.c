/* Encoding of outgoing control records. */
#include "proto/endpoint/internal.h"

bool endpoint_send_control(struct endpoint *endpoint, struct endpoint_session *session, const Wire__Control *control,
                           bool use_reserve) {
    size_t length = wire__control__get_packed_size(control);
    if (!flow_has_capacity(&session->out, length,
                           use_reserve ? endpoint->limits.block_limit : endpoint_get_ordinary_limit(endpoint)))
        return false;
    uint8_t kind = endpoint->options.gateway && session == endpoint->primary ? FRAME_GATEWAY : FRAME_CONTROL;
    wire__control__pack(control, engine_add_record(endpoint, session, kind, 0, length));
    return true;
}

bool endpoint_send_simple_control(struct endpoint *endpoint, struct endpoint_session *session,
                                  Wire__Control__BodyCase type, uint64_t value) {
    Wire__Control control = WIRE__CONTROL__INIT;
    Wire__Empty empty = WIRE__EMPTY__INIT;
    Wire__Refusal goodbye = WIRE__REFUSAL__INIT;
    goodbye.reason = WIRE__REASON__GOODBYE;
    control.body_case = type;
    if (type == WIRE__CONTROL__BODY_CONFIRM)
        control.confirm = &empty;
    else if (type == WIRE__CONTROL__BODY_RENEW)
        control.renew = &empty;
    else if (type == WIRE__CONTROL__BODY_CLOSE)
        control.close = &goodbye;
    else if (type == WIRE__CONTROL__BODY_SWITCH_KEY)
        control.switch_key = (uint32_t)value;
    else if (type == WIRE__CONTROL__BODY_PING)
        control.ping = value;
    else
        control.pong = value;
    return endpoint_send_control(endpoint, session, &control,
                                 type != WIRE__CONTROL__BODY_PING && type != WIRE__CONTROL__BODY_PONG);
}
