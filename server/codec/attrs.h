// An op's attributes, between the wire and the core.
#ifndef SHARDPLAN_SERVER_CODEC_ATTRS_H_
#define SHARDPLAN_SERVER_CODEC_ATTRS_H_

#include <google/protobuf/struct.pb.h>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "core/rules/attrs.h"

namespace shardplan::server {

// Whether a flag is true, or any of a list of them.
bool IsSet(const google::protobuf::Value& flags);

// Adds to `attrs` by ascending name. They borrow from `message`. Errors are
// about "attrs".
absl::Status DecodeAttrs(const google::protobuf::Struct& message,
                         absl::InlinedVector<Attr, 6>& attrs);

void Encode(const AttrValue& value, google::protobuf::Value& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_ATTRS_H_
