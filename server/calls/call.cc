#include "server/calls/call.h"

#include <utility>
#include <vector>

namespace shardplan::server {

grpc::ByteBuffer Borrow(const std::shared_ptr<const Reply>& reply) {
  using Share = std::shared_ptr<const Reply>;
  std::vector<grpc::Slice> slices;
  slices.reserve(reply->chunks.size());
  for (const std::string& chunk : reply->chunks) {
    slices.emplace_back(
        const_cast<char*>(chunk.data()), chunk.size(),
        [](void* share) { delete static_cast<Share*>(share); },
        new Share(reply));
  }
  return {slices.data(), slices.size()};
}

std::string Flatten(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  std::string bytes;
  if (!buffer.Dump(&slices).ok()) return bytes;
  bytes.reserve(buffer.Length());
  for (const grpc::Slice& slice : slices) {
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return bytes;
}

absl::Status Call::Open() {
  self_ = shared_from_this();
  ++record_.method().open_calls;
  return overhead_.TryResize(kBytesPerCall) ? absl::OkStatus()
                                            : handler_.memory.Full();
}

void Call::Answer(const grpc::ByteBuffer& request) {
  Reservation memory(handler_.memory);
  if (!memory.TryResize(static_cast<int64_t>(request.Length()))) {
    return End(handler_.memory.Full());
  }
  Execute(handler_, {Flatten(request), std::move(memory)},
          {.id = this,
           .check_wanted = [this] { return CheckWanted(); },
           .finish = [self = shared_from_this()](
                         const Outcome& outcome) { self->End(outcome); }});
}

void Call::End(const Outcome& outcome) {
  grpc::ByteBuffer reply = outcome.ok() ? Borrow(*outcome) : grpc::ByteBuffer();
  Send(reply, record_.Conclude(outcome.status()));
}

absl::Status Call::CheckWanted() const {
  if (deadline_ <= std::chrono::system_clock::now()) {
    return absl::DeadlineExceededError("the call's deadline has passed");
  }
  return cancelled_ ? absl::CancelledError("the call was cancelled")
                    : absl::OkStatus();
}

void Call::Cancel() {
  cancelled_ = true;
  handler_.capacity.Flush(this);
}

void Call::Close() {
  overhead_.Resize(0);
  --record_.method().open_calls;
  self_.reset();
}

}  // namespace shardplan::server
