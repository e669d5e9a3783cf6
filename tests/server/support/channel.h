// gRPC calls that carry raw bytes, so that tests can send what no generated
// stub would. It keeps gRPC's headers, which are slow to compile, out of them.
#ifndef SHARDPLAN_TESTS_SERVER_SUPPORT_CHANNEL_H_
#define SHARDPLAN_TESTS_SERVER_SUPPORT_CHANNEL_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace grpc {
class Channel;
}

namespace shardplan {

inline constexpr char kInferSpmd[] = "/shardplan.v1.ShardPlanner/InferSpmd";
inline constexpr char kBatchInferSpmd[] =
    "/shardplan.v1.ShardPlanner/BatchInferSpmd";
inline constexpr char kListRules[] = "/shardplan.v1.ShardPlanner/ListRules";
inline constexpr char kGetServerInfo[] =
    "/shardplan.v1.ShardPlanner/GetServerInfo";
inline constexpr char kLocateShards[] =
    "/shardplan.v1.ShardPlanner/LocateShards";
inline constexpr char kPlanReshard[] = "/shardplan.v1.ShardPlanner/PlanReshard";
inline constexpr char kListStrategies[] =
    "/shardplan.v1.ShardPlanner/ListStrategies";
inline constexpr char kPlanGraph[] = "/shardplan.v1.ShardPlanner/PlanGraph";
inline constexpr char kPlanJob[] = "/shardplan.v1.ShardPlanner/PlanJob";
inline constexpr char kHealthCheck[] = "/grpc.health.v1.Health/Check";
inline constexpr char kHealthWatch[] = "/grpc.health.v1.Health/Watch";

enum class Compression { kNone, kDeflate, kGzip };

struct RawCallOptions {
  absl::Duration timeout = absl::InfiniteDuration();
  Compression compression = Compression::kNone;
};

// A call whose request has been sent. Flow control holds a long reply back, and
// so keeps the call open, until it is read. Destroying the call cancels it.
class OpenCall {
 public:
  ~OpenCall();

  // Waits for the next reply. Returns nothing once there are no more.
  std::optional<std::string> Read();
  // Waits for the end of the call, and returns its last unread reply.
  absl::StatusOr<std::string> Finish();
  void Cancel();

 private:
  friend class Channel;
  struct State;
  OpenCall();

  std::unique_ptr<State> state_;
};

// One connection of its own, without retries. Thread-safe.
class Channel {
 public:
  // Connects at once, with retries, unless `connect` is false. In gRPC 1.51 a
  // connection attempt can fail for no reason when errno is overwritten, and
  // calls here are never retried.
  explicit Channel(const std::string& address, bool connect = true);

  std::unique_ptr<OpenCall> Open(const std::string& method,
                                 const std::string& request,
                                 const RawCallOptions& options = {}) const;

  absl::StatusOr<std::string> Call(const std::string& method,
                                   const std::string& request,
                                   const RawCallOptions& options = {}) const {
    return Open(method, request, options)->Finish();
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SERVER_SUPPORT_CHANNEL_H_
