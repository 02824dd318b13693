//! Flight's service trait, as a thin shell around [`Front`]'s own methods.
//!
//! Under the lifetime bounds of `async_trait`, the compiler proves anew for every method that
//! DataFusion's syntax tree is `Send`, which takes minutes. Boxed in a plain function, it does so once.

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::future::BoxFuture;
use tonic::{Request, Streaming};

use super::{Front, Replies, Reply};

macro_rules! pass_on {
    ($($call:ident($request:ty) -> $reply:ty;)*) => {$(
        fn $call<'this: 'call, 'call>(&'this self, request: Request<$request>) -> BoxFuture<'call, Reply<$reply>>
        where
            Self: 'call,
        {
            fn boxed(front: &Front, request: Request<$request>) -> BoxFuture<'_, Reply<$reply>> {
                Box::pin(Front::$call(front, request))
            }
            boxed(self, request)
        }
    )*};
}

impl FlightService for Front {
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListFlightsStream = Replies<FlightInfo>;
    type DoGetStream = Replies<FlightData>;
    type DoPutStream = Replies<PutResult>;
    type DoExchangeStream = Replies<FlightData>;
    type DoActionStream = Replies<arrow_flight::Result>;
    type ListActionsStream = Replies<ActionType>;

    pass_on! {
        handshake(Streaming<HandshakeRequest>) -> Replies<HandshakeResponse>;
        list_flights(Criteria) -> Replies<FlightInfo>;
        get_flight_info(FlightDescriptor) -> FlightInfo;
        poll_flight_info(FlightDescriptor) -> PollInfo;
        get_schema(FlightDescriptor) -> SchemaResult;
        do_get(Ticket) -> Replies<FlightData>;
        do_put(Streaming<FlightData>) -> Replies<PutResult>;
        do_exchange(Streaming<FlightData>) -> Replies<FlightData>;
        do_action(Action) -> Replies<arrow_flight::Result>;
        list_actions(Empty) -> Replies<ActionType>;
    }
}
