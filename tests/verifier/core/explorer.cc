#include "explorer.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <stdexcept>

namespace ppc::test {
namespace {

using Bits = uint64_t;

class Explorer {
 public:
  Explorer(const Script& script, Transport transport) : script_(script), transport_(transport) {
    for (int rank = 0; rank < std::ssize(script.ranks); ++rank) {
      const int first = static_cast<int>(steps_.size());
      for (const Statement& statement : script.ranks[rank]) {
        Step step{&statement, rank, first};
        if (std::max(steps_.size(), calls_.size() + statement.calls.size()) >= 64) {
          throw std::length_error("the script is too long for the explorer");
        }
        for (const Call& call : statement.calls) {
          step.calls |= Bits{1} << calls_.size();
          calls_.push_back({call, rank, statement.communicator, static_cast<int>(steps_.size())});
        }
        steps_.push_back(step);
      }
    }
  }

  bool Hangs() {
    std::set<State> seen = {{}};
    for (std::vector<State> open = {{}}; !open.empty();) {
      const State state = open.back();
      open.pop_back();
      const std::vector<State> moves = Moves(state);
      if (moves.empty() && !Finished(state)) return true;
      for (const State& next : moves) {
        if (seen.insert(next).second) open.push_back(next);
      }
    }
    return false;
  }

 private:
  struct Step {
    const Statement* statement;
    int rank;
    int first_of_rank;
    Bits calls = 0;
  };
  struct Placed : Call {
    int rank;
    int communicator;
    int step;
  };
  struct State {
    Bits started = 0;    // steps
    Bits delivered = 0;  // calls
    auto operator<=>(const State&) const = default;
  };

  static bool Has(Bits bits, int index) { return (bits >> index & 1) != 0; }

  bool Over(const State& state, int step) const {
    Bits awaited = steps_[step].calls;
    for (int call = 0; transport_ == Transport::kBuffered && call < std::ssize(calls_); ++call) {
      if (calls_[call].kind == Call::kSend) awaited &= ~(Bits{1} << call);
    }
    return Has(state.started, step) && (awaited & ~state.delivered) == 0;
  }

  bool Finished(const State& state) const {
    for (int step = 0; step < std::ssize(steps_); ++step) {
      if (!Over(state, step)) return false;
    }
    return true;
  }

  bool SameStream(const Statement& x, const Statement& y) const {
    const auto stream = [&](const Statement& post) {
      const bool lone_message = post.calls.size() == 1 && post.calls[0].kind != Call::kCollective;
      return std::pair(post.communicator, transport_ == Transport::kLazyStreams && lone_message
                                              ? post.calls[0].peer
                                              : -1);
    };
    return x.kind == Statement::kPost && y.kind == Statement::kPost && stream(x) == stream(y);
  }

  bool MayStart(const State& state, int step) const {
    const Statement& statement = *steps_[step].statement;
    const bool streams =
        transport_ == Transport::kEagerStreams || transport_ == Transport::kLazyStreams;
    for (int earlier = steps_[step].first_of_rank; earlier < step; ++earlier) {
      const Statement& other = *steps_[earlier].statement;
      const bool must_be_over = transport_ == Transport::kStrict ||
                                other.kind != Statement::kPost ||
                                (streams && SameStream(other, statement));
      if (must_be_over ? !Over(state, earlier) : !streams && !Has(state.started, earlier)) {
        return false;
      }
    }
    return statement.kind != Statement::kWait ||
           Over(state, steps_[step].first_of_rank + statement.post);
  }

  // The oldest undelivered call of this kind, if its rank has started it.
  int Front(const State& state, int rank, Call::Kind kind, int peer, int communicator) const {
    for (int call = 0; call < std::ssize(calls_); ++call) {
      const Placed& each = calls_[call];
      if (Has(state.delivered, call) || each.rank != rank || each.kind != kind ||
          each.communicator != communicator) {
        continue;
      }
      if (kind == Call::kCollective || each.peer == peer) {
        return Has(state.started, each.step) ? call : -1;
      }
    }
    return -1;
  }

  // The calls that can be delivered together with `call` now; 0 if it must wait.
  Bits Meeting(const State& state, int call) const {
    const Placed& own = calls_[call];
    std::vector<int> parties = {Front(state, own.rank, own.kind, own.peer, own.communicator)};
    if (own.kind == Call::kCollective) {
      for (const int rank : script_.members[own.communicator]) {
        parties.push_back(Front(state, rank, own.kind, 0, own.communicator));
      }
    } else {
      parties.push_back(Front(state, own.peer, own.kind == Call::kSend ? Call::kRecv : Call::kSend,
                              own.rank, own.communicator));
    }
    if (parties[0] != call || std::ranges::min(parties) < 0) return 0;
    Bits bits = 0;
    for (const int party : parties) {
      if (calls_[party].label != own.label) return 0;
      bits |= Bits{1} << party;
    }
    return bits;
  }

  // Under STRICT a group ends only together with every group that it touches.
  Bits Exchange(State state, Bits wanted) const {
    const Bits before = state.delivered;
    while ((wanted & ~state.delivered) != 0) {
      Bits met = 0;
      for (int call = 0; met == 0 && call < std::ssize(calls_); ++call) {
        met = Has(wanted, call) ? Meeting(state, call) : 0;
      }
      if (met == 0) return 0;
      state.delivered |= met;
      for (const Step& step : steps_) wanted |= (step.calls & met) != 0 ? step.calls : 0;
    }
    return state.delivered & ~before;
  }

  std::vector<State> Moves(const State& state) const {
    std::vector<State> moves;
    for (int step = 0; step < std::ssize(steps_); ++step) {
      if (!Has(state.started, step) && MayStart(state, step)) {
        moves.push_back({state.started | Bits{1} << step, state.delivered});
      }
    }
    for (int call = 0; call < std::ssize(calls_); ++call) {
      const Bits met = transport_ == Transport::kStrict
                           ? Exchange(state, steps_[calls_[call].step].calls)
                           : Meeting(state, call);
      if (met != 0) moves.push_back({state.started, state.delivered | met});
    }
    return moves;
  }

  const Script& script_;
  Transport transport_;
  std::vector<Step> steps_;
  std::vector<Placed> calls_;
};

}  // namespace

bool CanHang(const Script& script, Transport transport) {
  return Explorer(script, transport).Hangs();
}

}  // namespace ppc::test
