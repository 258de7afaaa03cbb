// Sends small messages between ranks on one machine through mailboxes, and all else through another
// transport. A message over Gloo takes three packets and wakes two threads, which for small stages
// costs more than their compute.
#include <fmt/format.h>
#include <sched.h>

#include <map>

#include "ppc/executor/transport.h"
#include "transport/shm/mailbox.h"

namespace ppc {
namespace {

using runtime::Mailbox;
using Mailboxes = std::map<int, std::unique_ptr<Mailbox>>;  // by peer; null where there is none

class Delivery : public Transfer {
 public:
  // A send is complete at once, and has no mailbox.
  Delivery(Mailbox* inbox, uint64_t number) : inbox_(inbox), number_(number) {}

  void Wait() override {
    if (inbox_ != nullptr) inbox_->Deliver(number_);
  }

 private:
  Mailbox* inbox_;
  uint64_t number_;
};

class Shortcut : public Communicator {
 public:
  Shortcut(Communicator& inner, Mailboxes inboxes, Mailboxes outboxes)
      : inner_(inner), inboxes_(std::move(inboxes)), outboxes_(std::move(outboxes)) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }

  std::unique_ptr<Transfer> Send(std::span<const at::Tensor> tensors, int peer) override {
    Mailbox* outbox = Route(outboxes_, tensors, peer);
    if (outbox == nullptr) return inner_.Send(tensors, peer);
    outbox->Send(tensors);
    return std::make_unique<Delivery>(nullptr, 0);
  }

  std::unique_ptr<Transfer> Receive(std::span<const at::Tensor> tensors, int peer) override {
    Mailbox* inbox = Route(inboxes_, tensors, peer);
    if (inbox == nullptr) return inner_.Receive(tensors, peer);
    return std::make_unique<Delivery>(inbox, inbox->Expect(tensors));
  }

  std::unique_ptr<Transfer> AllReduce(const at::Tensor& tensor, Reduction reduction) override {
    return inner_.AllReduce(tensor, reduction);
  }
  std::unique_ptr<Transfer> Broadcast(const at::Tensor& tensor, int root) override {
    return inner_.Broadcast(tensor, root);
  }
  std::unique_ptr<Transfer> AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    return inner_.AllGather(whole, part);
  }
  std::unique_ptr<Transfer> ReduceScatter(const at::Tensor& part,
                                          const at::Tensor& whole) override {
    return inner_.ReduceScatter(part, whole);
  }
  std::unique_ptr<Transfer> AllToAll(const at::Tensor& received, at::IntArrayRef received_counts,
                                     const at::Tensor& sent, at::IntArrayRef sent_counts) override {
    return inner_.AllToAll(received, received_counts, sent, sent_counts);
  }

 private:
  // Both ends know the size, so they choose alike.
  static Mailbox* Route(Mailboxes& mailboxes, std::span<const at::Tensor> tensors, int peer) {
    return runtime::BytesOf(tensors) <= Mailbox::kMaxMessageBytes ? mailboxes[peer].get() : nullptr;
  }

  Communicator& inner_;
  Mailboxes inboxes_;
  Mailboxes outboxes_;
};

// Waking a thread takes longer than a small stage computes, but spinning needs a core to spare.
std::chrono::microseconds SpinTime(int world) {
  cpu_set_t cores;
  const bool spare = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) >= world;
  return std::chrono::microseconds(spare ? 200 : 0);
}

class SharedMemoryTransport : public Transport {
 public:
  SharedMemoryTransport(const TransportContext& context, std::unique_ptr<Transport> inner)
      : store_(context.store),
        inner_(std::move(inner)),
        waiting_{SpinTime(context.world), &aborted_} {}

  Communicator& Connect(const CommunicatorSpec& spec) override {
    Communicator& inner = inner_->Connect(spec);
    const int own = inner.rank();
    const auto key = [&](const char* topic, int from, int to) {
      return fmt::format("mailbox/{}/{}/{}-{}", spec.name, topic, from, to);
    };
    Mailboxes inboxes;
    Mailboxes outboxes;
    for (const int peer : spec.peers) {
      inboxes[peer] = Mailbox::Create(waiting_);
      store_->set(key("name", peer, own), inboxes[peer] ? inboxes[peer]->name() : "none");
    }
    for (const int peer : spec.peers) {
      outboxes[peer] = Mailbox::Open(store_->get_to_str(key("name", own, peer)), waiting_);
      store_->set(key("opened", own, peer), std::string(outboxes[peer] ? "yes" : "no"));
    }
    for (const int peer : spec.peers) {
      if (store_->get_to_str(key("opened", peer, own)) != "yes") inboxes[peer].reset();
      if (inboxes[peer]) inboxes[peer]->Unlink();
    }
    return shortcuts_.emplace_back(inner, std::move(inboxes), std::move(outboxes));
  }

  void Label(int64_t label) override { inner_->Label(label); }
  void Synchronize() override { inner_->Synchronize(); }
  TransportHealth Poll() override { return inner_->Poll(); }

  void Abort() override {
    aborted_ = true;
    inner_->Abort();
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::unique_ptr<Transport> inner_;
  std::atomic<bool> aborted_ = false;
  Mailbox::Waiting waiting_;
  std::deque<Shortcut> shortcuts_;
};

}  // namespace

std::unique_ptr<Transport> MakeCpuTransport(const TransportContext& context) {
  return std::make_unique<SharedMemoryTransport>(context, MakeGlooTransport(context));
}

}  // namespace ppc
