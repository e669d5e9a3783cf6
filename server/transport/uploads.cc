#include "server/transport/uploads.h"

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>
#include <grpc/grpc.h>
#include <grpc/support/alloc.h>

#include <cstdint>
#include <limits>

#include "absl/strings/numbers.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::Value;

// Frees `json`, which is null for what no longer exists.
Value Parse(char* json) {
  Value value;
  if (json != nullptr)
    google::protobuf::util::JsonStringToMessage(json, &value);
  gpr_free(json);
  return value;
}

// channelz leaves out what is empty or zero.
const Value& Member(const Value& object, const char* name) {
  const auto& members = object.struct_value().fields();
  const auto member = members.find(name);
  return member == members.end() ? Value::default_instance() : member->second;
}

int64_t Number(const Value& object, const char* name) {
  int64_t number = 0;
  return absl::SimpleAtoi(Member(object, name).string_value(), &number) ? number
                                                                        : 0;
}

// A call, or a health watch, has one request. One that was abandoned halfway
// makes this true for as long as its connection has any call open.
bool AwaitsRequest(int64_t socket_id) {
  const Value socket = Parse(grpc_channelz_get_socket(socket_id));
  const Value& counts = Member(Member(socket, "socket"), "data");
  const int64_t started = Number(counts, "streamsStarted");
  const int64_t ended =
      Number(counts, "streamsSucceeded") + Number(counts, "streamsFailed");
  return started > ended && started != Number(counts, "messagesReceived");
}

}  // namespace

bool AnyRequestIsArriving() {
  const Value servers = Parse(grpc_channelz_get_servers(0));
  for (const Value& server : Member(servers, "server").list_value().values()) {
    const Value sockets = Parse(grpc_channelz_get_server_sockets(
        Number(Member(server, "ref"), "serverId"), /*start_socket_id=*/0,
        /*max_results=*/std::numeric_limits<int>::max()));
    for (const Value& socket :
         Member(sockets, "socketRef").list_value().values()) {
      if (AwaitsRequest(Number(socket, "socketId"))) return true;
    }
  }
  return false;
}

}  // namespace shardplan::server
