"""A lead agent and three specialists that run concurrently, in one batch on one model."""

import asyncio

from needle import Needle, tool
from needle.events import ChildEvent, OutcomeEvent, StartEvent, TextEvent


@tool(read_only=True)
async def get_forecast(city: str) -> str:
    """Get the weather forecast for a city."""
    return "sunny, 24 degrees"


@tool(read_only=True)
async def find_hotel(city: str) -> str:
    """Find a hotel in a city."""
    return "Casa Azul, 90 euros a night"


@tool(read_only=True)
async def find_restaurant(city: str) -> str:
    """Find a restaurant in a city."""
    return "O Farol, which serves grilled fish"


lead_agent = Needle(
    [
        Needle([get_forecast]).as_tool("ask_weather", "Ask the weather expert a question."),
        Needle([find_hotel]).as_tool("ask_hotels", "Ask the hotel expert a question."),
        Needle([find_restaurant]).as_tool("ask_food", "Ask the restaurant expert a question."),
    ]
)


async def main() -> None:
    query = "I am going to Lisbon. What is the weather, which hotel, and which restaurant?"
    async with lead_agent.stream(query) as events:
        async for event in events:
            match event:
                case StartEvent(call):
                    print(f"{call['name']} is asked: {call['arguments']['query']}")
                case ChildEvent(call, OutcomeEvent(child_call, result=result)):
                    print(f"  {call['name']} ran {child_call['name']}: {result}")
                case OutcomeEvent(call, result=result):
                    print(f"{call['name']} says: {result}")
                case TextEvent(text):
                    print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main())
