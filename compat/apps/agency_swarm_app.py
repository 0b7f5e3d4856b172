"""An agency-swarm agency, polled and then streamed. It does not import shim."""

from agency_swarm import Agency, AgencyEventHandler, Agent, BaseTool


class get_weather(BaseTool):
    """Get the weather in a city."""

    city: str

    def run(self):
        return f"sunny in {self.city}"


class Printer(AgencyEventHandler):
    def on_text_delta(self, delta, snapshot):
        print(delta.value, end="")

    def on_text_done(self, text):
        print()


def create_agency():
    return Agency([Agent(name="Weather", instructions="Be brief.", tools=[get_weather], model="gpt-4o")])


QUESTIONS = ("What is the weather in Paris?", "What did I ask?")
polled, streamed = create_agency(), create_agency()
for question in QUESTIONS:
    print(polled.get_completion(question))
for question in QUESTIONS:
    streamed.get_completion_stream(question, event_handler=Printer)
