// A Hugging Face config, from the wire to the core.
#ifndef SHARDPLAN_SERVER_CODEC_HF_CONFIG_H_
#define SHARDPLAN_SERVER_CODEC_HF_CONFIG_H_

#include <google/protobuf/struct.pb.h>

#include "absl/status/statusor.h"
#include "core/job/hf_config.h"

namespace shardplan::server {

// An object within a list becomes null. Errors are about "model".
absl::StatusOr<HfConfig> DecodeHfConfig(
    const google::protobuf::Struct& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_HF_CONFIG_H_
