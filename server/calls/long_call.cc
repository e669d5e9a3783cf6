#include "server/calls/long_call.h"

namespace shardplan::server {

grpc::ServerGenericBidiReactor* LongCall::Start() {
  absl::Status status = Open();
  if (status.ok()) {
    status = uploads_.Enter(
        this, [this, self = shared_from_this()] { StartRead(&request_); });
  }
  if (!status.ok()) End(status);
  return this;
}

void LongCall::OnReadDone(bool arrived) {
  absl::Status status = arrived ? record_.CheckSize(request_) : CheckWanted();
  if (arrived && status.ok()) return OnRequest();
  status.Update(absl::CancelledError("the call ended without a request"));
  request_.Clear();
  FreeSlot();
  End(status);
}

void LongCall::OnRequest() {
  FreeSlot();
  Answer(request_);
  request_.Clear();
}

void LongCall::Send(grpc::ByteBuffer& reply, const grpc::Status& status) {
  if (!status.ok()) return Finish(status);
  response_.Swap(&reply);
  StartWriteAndFinish(&response_, grpc::WriteOptions(), status);
}

void LongCall::OnCancel() {
  Cancel();
  // A read that has begun fails, and ends the call that way.
  if (FreeSlot()) End(CheckWanted());
}

void LongCall::OnDone() {
  response_.Clear();
  Close();
}

}  // namespace shardplan::server
