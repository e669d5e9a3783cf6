#ifndef SHARDPLAN_CLIENT_CPP_CONNECTION_H_
#define SHARDPLAN_CLIENT_CPP_CONNECTION_H_

#include <atomic>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"
#include "shardplan/client.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace shardplan {

// A channel to every address of one target, and the retries of its calls.
class Connection {
 public:
  Connection(const std::string& target, const ClientOptions& options);

  const ClientOptions& options() const { return options_; }
  const absl::Status& status() const { return channel_.status(); }

  // `method` is /SERVICE/METHOD.
  absl::Status Call(const std::string& method,
                    const google::protobuf::MessageLite& request,
                    absl::Duration timeout,
                    google::protobuf::MessageLite& response) const;

 private:
  // OK once there is a connection, and else `failure` with the likely cause.
  absl::Status WaitForServer(absl::Time deadline,
                             const absl::Status& failure) const;

  std::string target_;
  ClientOptions options_;
  absl::StatusOr<std::shared_ptr<grpc::Channel>> channel_;
  mutable std::atomic<bool> has_reached_server_ = false;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CLIENT_CPP_CONNECTION_H_
