// What the targets that call handlers share. Their input is a byte that selects
// an RPC, and then its request.
#ifndef SHARDPLAN_TESTS_FUZZ_RPC_H_
#define SHARDPLAN_TESTS_FUZZ_RPC_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/handlers/handlers.h"
#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/inference.pb.h"
#include "tests/fuzz/target.h"

namespace shardplan::fuzz {

using ::google::protobuf::Message;

// Keeps an execution short. Most small graphs are planned within so many polls.
inline constexpr int kUsualPolls = 24;

// Runs a handler and its parts as the transport may: each is interrupted once,
// and parts go out of order. Requires a reply that parses, or an error that a
// client can receive and that blames the request. Long work ends as CANCELLED.
absl::Status Call(server::Handler* handler, absl::string_view request,
                  Message& reply, int max_polls = kUsualPolls);

struct Rpc {
  const Message& (*request_type)();
  bool (*run)(absl::string_view request);
};

template <typename Request>
const Message& TypeOf() {
  return Request::default_instance();
}

// An RPC whose answers go to `kCheck`.
template <typename Request, typename Reply, server::Handler* kHandler,
          void (*kCheck)(const Request&, const Reply&)>
constexpr Rpc kRpc = {TypeOf<Request>, [](absl::string_view bytes) {
                        Reply reply;
                        if (!Call(kHandler, bytes, reply).ok()) return false;
                        Request request;
                        REQUIRE(request.ParseFromString(std::string(bytes)));
                        kCheck(request, reply);
                        return true;
                      }};

bool RunRpc(absl::Span<const Rpc> rpcs, absl::string_view input);
bool MutateRpc(absl::Span<const Rpc> rpcs, std::string& input,
               const Inspiration& inspiration);

template <const auto& kRpcs>
constexpr Target RpcTarget(Texts (*seeds)(), Texts (*words)()) {
  return {[](absl::string_view input) { return RunRpc(kRpcs, input); }, seeds,
          words,
          [](std::string& input, const Inspiration& inspiration) {
            return MutateRpc(kRpcs, input, inspiration);
          }};
}

// The input that sends `request` to the one of `rpcs` that takes its type.
std::string Seed(absl::Span<const Rpc> rpcs, const Message& request);

// Equal messages give equal bytes.
std::string Bytes(const Message& message);

// The server sorts a request's maps first, which must not change its meaning.
template <typename Request>
std::string Sorted(absl::string_view bytes, void (*sort_maps)(std::string&)) {
  std::string sorted(bytes);
  sort_maps(sorted);
  if (sorted == bytes) return sorted;
  Request before;
  Request after;
  const bool parses = before.ParseFromString(std::string(bytes));
  REQUIRE(after.ParseFromString(sorted) == parses);
  REQUIRE(!parses || Bytes(before) == Bytes(after));
  return sorted;
}

void ParseText(absl::string_view text, Message& message);

template <typename Request>
Request FromText(absl::string_view text) {
  Request request;
  ParseText(text, request);
  return request;
}

// A call of every built-in op on a small mesh, with its answer.
std::vector<std::pair<v1::InferSpmdRequest, v1::InferSpmdResponse>>
CallsOfEveryOp();

// The names of ops, attributes, their choices, and dtypes.
Texts RequestWords();

}  // namespace shardplan::fuzz

#endif  // SHARDPLAN_TESTS_FUZZ_RPC_H_
