#ifndef SHARDPLAN_SERVER_CALLS_LONG_CALL_H_
#define SHARDPLAN_SERVER_CALLS_LONG_CALL_H_

#include <grpcpp/generic/async_generic_service.h>

#include "server/calls/call.h"

namespace shardplan::server {

// A call whose request may be long. It is served as a stream of one message
// each way. That is the same on the wire, and lets the request wait unread.
class LongCall : public Call, public grpc::ServerGenericBidiReactor {
 public:
  LongCall(const CallRecord& record, UploadQueue& uploads)
      : Call(record), uploads_(uploads) {}

  // Returns the reactor for gRPC. A shared_ptr must own the call.
  grpc::ServerGenericBidiReactor* Start();

 protected:
  // `request_` is there, and within its limit. Must free the upload's slot.
  virtual void OnRequest();
  // Returns whether the call was still waiting for one.
  bool FreeSlot() { return uploads_.Leave(this); }
  void OnCancel() override;

  grpc::ByteBuffer request_;

 private:
  void OnReadDone(bool arrived) override;
  void Send(grpc::ByteBuffer& reply, const grpc::Status& status) override;
  void OnDone() override;

  UploadQueue& uploads_;
  grpc::ByteBuffer response_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_LONG_CALL_H_
